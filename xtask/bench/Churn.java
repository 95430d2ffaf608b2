import java.util.concurrent.FutureTask;
import java.util.function.LongUnaryOperator;

/** Each step has a new thread and a new class loader, whose class is soon unloaded. */
final class Churn implements Workload {
  private static final int STEPS_PER_COLLECTION = 200;

  private int steps;

  Churn(String[] arguments) {}

  private static long serve() throws Exception {
    LongUnaryOperator plugin = new Plugins().define(1);
    long value = 7;
    for (int call = 0; call < 100; call++) {
      value = Spin.work(plugin.applyAsLong(value));
    }
    return value;
  }

  @Override
  public long step() throws Exception {
    if (++steps % STEPS_PER_COLLECTION == 0) {
      System.gc();
    }
    FutureTask<Long> task = new FutureTask<>(Churn::serve);
    new Thread(task).start();
    return task.get();
  }
}
