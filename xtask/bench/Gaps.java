/** Reads the clock without pause, and adds up the gaps in it: the time taken from this thread. */
final class Gaps implements Workload {
  /** Two readings are some tens of nanoseconds apart. */
  private static final long SHORTEST_GAP_NS = 1_000;
  /** No probe takes this long: another thread, or the hypervisor, had the CPU. */
  private static final long LONG_GAP_NS = 100_000;

  private long previousNs = System.nanoTime();
  private long shortGapsNs;
  private long longGapsNs;

  Gaps(String[] arguments) {}

  @Override
  public long step() {
    for (int call = 0; call < 50; call++) {
      watch();
    }
    return 0;
  }

  private void watch() {
    for (int reading = 0; reading < 1_000; reading++) {
      long nowNs = System.nanoTime();
      long gapNs = nowNs - previousNs;
      previousNs = nowNs;
      if (gapNs >= LONG_GAP_NS) {
        longGapsNs += gapNs;
      } else if (gapNs >= SHORTEST_GAP_NS) {
        shortGapsNs += gapNs;
      }
    }
  }

  @Override
  public String counters() {
    return shortGapsNs + " " + longGapsNs;
  }
}
