import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicLong;

/**
 * A pool in which one request in 500 is slow: in turn it sleeps, computes, or makes many short
 * waits. The counter is the number of requests that took 50 ms by their own clock.
 */
final class Stalls implements Workload {
  private static final int REQUESTS_PER_STALL = 500;
  private static final int STALL_MS = 80;
  private static final long SLOW_NS = 50_000_000;

  private final ExecutorService pool = Executors.newFixedThreadPool(4);
  private final AtomicLong slowRequests = new AtomicLong();
  private int stalls;

  Stalls(String[] arguments) {}

  private long serve(int cause) throws InterruptedException {
    long startNs = System.nanoTime();
    long value = Spin.work(7);
    while (cause >= 0 && System.nanoTime() < startNs + STALL_MS * 1_000_000L) {
      switch (cause) {
        case 0 -> Thread.sleep(STALL_MS);
        case 1 -> value = Spin.work(7);
        default -> Thread.sleep(2);
      }
    }
    slowRequests.addAndGet(System.nanoTime() - startNs >= SLOW_NS ? 1 : 0);
    return value;
  }

  @Override
  public long step() throws Exception {
    long checksum = 0;
    for (int request = 1; request <= REQUESTS_PER_STALL; request++) {
      int cause = request == REQUESTS_PER_STALL ? stalls++ % 3 : -1;
      Callable<Long> task = () -> serve(cause);
      checksum += pool.submit(task).get();
    }
    return checksum;
  }

  @Override
  public String counters() {
    return slowRequests.toString();
  }
}
