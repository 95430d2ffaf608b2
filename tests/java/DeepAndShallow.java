import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;

/** Makes slow calls that compute for as long at the top of a deep stack as of a shallow one. */
public final class DeepAndShallow {
  private static final long PHASE_NS = 700_000_000;
  private static final long REQUEST_INTERVAL_MS = 1500;
  private static final int FRAMES = 900;

  private DeepAndShallow() {}

  public static void main(String[] args) {
    ExecutorService pool = Executors.newSingleThreadExecutor();
    Driver.ready();
    while (Driver.running()) {
      pool.execute(DeepAndShallow::serve);
      Driver.sleep(REQUEST_INTERVAL_MS);
    }
    pool.shutdownNow();
  }

  static void serve() {
    shallow();
    descend(FRAMES);
  }

  static void shallow() {
    Driver.spin(PHASE_NS);
  }

  static int descend(int frames) {
    if (frames > 1) {
      return descend(frames - 1) + 1;
    }
    Driver.spin(PHASE_NS);
    return 1;
  }
}
