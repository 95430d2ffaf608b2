import java.util.concurrent.atomic.AtomicLongArray;

/** A histogram of microseconds, whose text is its counts. */
final class Latencies {
  private static final int BUCKETS_PER_DOUBLING = 8;
  private static final int BUCKETS = 20 * BUCKETS_PER_DOUBLING;

  private final AtomicLongArray counts = new AtomicLongArray(BUCKETS);

  void add(long latencyNs) {
    int bucket = (int) (Math.log(latencyNs / 1e3) / Math.log(2) * BUCKETS_PER_DOUBLING);
    counts.incrementAndGet(Math.max(0, Math.min(bucket, BUCKETS - 1)));
  }

  @Override
  public String toString() {
    return counts.toString().replaceAll("\\D+", " ");
  }
}
