import java.util.concurrent.Semaphore;
import java.util.stream.Stream;

/** Passes a turn once around 200 threads, each of which wakes the next. */
final class Ring implements Workload {
  private static final int THREADS = 200;

  /** The last is the harness's. */
  private final Semaphore[] turns =
      Stream.generate(() -> new Semaphore(0)).limit(THREADS + 1).toArray(Semaphore[]::new);

  private long value;

  Ring(String[] arguments) {
    for (int index = 0; index < THREADS; index++) {
      Semaphore own = turns[index];
      Semaphore next = turns[index + 1];
      Thread thread = new Thread(() -> takeTurns(own, next), "ring-" + index);
      thread.setDaemon(true);
      thread.start();
    }
  }

  private void takeTurns(Semaphore own, Semaphore next) {
    while (true) {
      own.acquireUninterruptibly();
      value = Spin.work(value);
      next.release();
    }
  }

  @Override
  public long step() throws InterruptedException {
    value = 7;
    turns[0].release();
    turns[THREADS].acquire();
    return value;
  }
}
