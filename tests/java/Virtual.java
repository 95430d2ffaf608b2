import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;

/**
 * Rounds of 20,000 virtual threads each call {@code visit} once, and half of them sleep inside it
 * (kind 1). A call's value is 256 times the carrier that it began on, plus the one it ended on.
 */
public final class Virtual {
  private static final int THREADS = 20_000;

  private Virtual() {}

  public static void main(String[] args) throws Exception {
    Driver.ready();
    while (Driver.running()) {
      // By reflection, so that all programs compile together as Java 8.
      Object created = Executors.class.getMethod("newVirtualThreadPerTaskExecutor").invoke(null);
      ExecutorService executor = (ExecutorService) created;
      for (int i = 0; i < THREADS; i++) {
        int sleepMs = i % 2 * (1 + i % 20);
        executor.execute(() -> logged(sleepMs));
      }
      executor.shutdown();
      executor.awaitTermination(1, TimeUnit.DAYS);
    }
    CallLog.save();
  }

  static void logged(int sleepMs) {
    int firstCarrier = carrier();
    long start = System.nanoTime();
    visit(sleepMs);
    long end = System.nanoTime();
    CallLog.add(sleepMs > 0 ? 1 : 0, start, end, 256 * firstCarrier + carrier());
  }

  static void visit(int sleepMs) {
    Driver.spin(20_000);
    if (sleepMs > 0) {
      Driver.sleep(sleepMs);
    }
    Driver.spin(20_000);
  }

  /** A mounted thread describes itself as "VirtualThread[#9]/runnable@ForkJoinPool-1-worker-2". */
  private static int carrier() {
    String description = Thread.currentThread().toString();
    return Integer.parseInt(description.substring(description.lastIndexOf('-') + 1));
  }
}
