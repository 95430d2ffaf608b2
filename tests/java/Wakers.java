import java.util.concurrent.locks.LockSupport;

/** Threads that wake thousands of times a second, and so preempt whatever runs on any CPU. */
public final class Wakers {
  private static final int THREADS_PER_CPU = 3;
  private static final long WORK_NS = 40_000;
  private static final long SLEEP_NS = 50_000;

  private Wakers() {}

  public static void main(String[] args) {
    for (int i = 0; i < THREADS_PER_CPU * Runtime.getRuntime().availableProcessors(); i++) {
      new Thread(Wakers::workInBursts).start();
    }
    Driver.ready();
  }

  private static void workInBursts() {
    while (Driver.running()) {
      Driver.spin(WORK_NS);
      LockSupport.parkNanos(SLEEP_NS);
    }
  }
}
