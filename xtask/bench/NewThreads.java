/** Starts a thread for each piece of work, thousands of times a second. */
final class NewThreads implements Workload {
  private long value;

  NewThreads(String[] arguments) {}

  private void serve() {
    for (int call = 0; call < 5; call++) {
      value = Spin.work(value);
    }
  }

  @Override
  public long step() throws InterruptedException {
    value = 7;
    for (int request = 0; request < 10; request++) {
      Thread thread = new Thread(this::serve);
      thread.start();
      thread.join();
    }
    return value;
  }
}
