/** The work of the stress cases. */
final class Spin {
  private Spin() {}

  /** Takes some ten microseconds. */
  static long work(long seed) {
    long value = seed;
    for (int round = 0; round < 10_000; round++) {
      value ^= value << 13;
      value ^= value >>> 7;
      value ^= value << 17;
    }
    return value;
  }
}
