import java.io.InputStream;
import java.net.URI;
import java.net.URL;
import java.util.concurrent.Callable;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;

/**
 * Loads a server on loopback through four connections: Load http|kafka PORT.
 *
 * <p>At first each connection sends its next request as soon as it has the answer. Once paced, a
 * request's latency counts from when it was due, so a stall shows in every request that it delays.
 * The counters are a histogram of the latencies.
 */
final class Load implements Workload {
  private static final int CONNECTIONS = 4;

  private final Latencies latencies = new Latencies();
  private final AtomicLong nextDueNs = new AtomicLong();
  private volatile long intervalNs;

  Load(String[] arguments) throws Exception {
    String address = "127.0.0.1:" + arguments[1];
    for (int index = 0; index < CONNECTIONS; index++) {
      Callable<?> request = arguments[0].equals("kafka") ? Producer.to(address) : get(address);
      Thread thread = new Thread(() -> send(request), "load-" + index);
      thread.setDaemon(true);
      thread.start();
    }
  }

  private static Callable<?> get(String address) throws Exception {
    URL page = URI.create("http://" + address + "/").toURL();
    return () -> {
      try (InputStream answer = page.openStream()) {
        return answer.readAllBytes();
      }
    };
  }

  private void send(Callable<?> request) {
    try {
      while (true) {
        long dueNs = intervalNs == 0 ? System.nanoTime() : nextDueNs.getAndAdd(intervalNs);
        while (System.nanoTime() < dueNs) {
          LockSupport.parkNanos(dueNs - System.nanoTime());
        }
        request.call();
        latencies.add(System.nanoTime() - dueNs);
      }
    } catch (Exception failure) {
      failure.printStackTrace();
      System.exit(1);
    }
  }

  @Override
  public void pace(long requestsPerSecond) {
    nextDueNs.set(System.nanoTime());
    intervalNs = 1_000_000_000 / requestsPerSecond;
  }

  @Override
  public long step() {
    return 0;
  }

  @Override
  public String counters() {
    return latencies.toString();
  }
}
