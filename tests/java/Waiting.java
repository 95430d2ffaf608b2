import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;
import java.util.concurrent.Semaphore;
import java.util.concurrent.locks.LockSupport;

/**
 * Each call of {@code handle} spins for 10 ms, sleeps for 20 ms and waits 30 ms for a lock. Its
 * logged value is its CPU time.
 */
public final class Waiting {
  private static final long MILLISECOND = 1_000_000;
  private static final ThreadMXBean THREADS = ManagementFactory.getThreadMXBean();
  private static final Object LOCK = new Object();
  private static final Semaphore TAKE = new Semaphore(0);
  private static final Semaphore TAKEN = new Semaphore(0);
  private static volatile boolean wanted;

  private Waiting() {}

  public static void main(String[] args) throws Exception {
    Thread holder = new Thread(Waiting::holdLock, "holder");
    holder.setDaemon(true);
    holder.start();
    Driver.ready();
    while (Driver.running()) {
      TAKE.release();
      TAKEN.acquire();
      long cpuBefore = THREADS.getCurrentThreadCpuTime();
      long start = System.nanoTime();
      handle(holder);
      long end = System.nanoTime();
      CallLog.add(0, start, end, THREADS.getCurrentThreadCpuTime() - cpuBefore);
    }
    CallLog.save();
  }

  static void handle(Thread holder) {
    compute();
    nap();
    wanted = true;
    LockSupport.unpark(holder);
    enterLock();
  }

  /** By the thread's CPU clock, so that it is 10 ms on a busy host too. */
  static void compute() {
    long deadline = THREADS.getCurrentThreadCpuTime() + 10 * MILLISECOND;
    while (THREADS.getCurrentThreadCpuTime() < deadline) {
      Driver.spin(20_000);
    }
  }

  static void nap() {
    Driver.sleep(20);
  }

  static void enterLock() {
    synchronized (LOCK) {
      Driver.sink++;
    }
  }

  private static void holdLock() {
    while (true) {
      TAKE.acquireUninterruptibly();
      synchronized (LOCK) {
        TAKEN.release();
        while (!wanted) {
          LockSupport.park();
        }
        wanted = false;
        Driver.sleep(30);
      }
    }
  }
}
