/** A fixed amount of work. Unlike a spin by the clock, it takes longer when it is disturbed. */
final class Work {
  private static final int CALIBRATION_STEPS = 5000;

  private Work() {}

  static long steps(long count) {
    long state = count | 1;
    for (long i = 0; i < count; i++) {
      state ^= state << 13;
      state ^= state >>> 7;
      state ^= state << 17;
    }
    return state;
  }

  /** About how many steps take this long. */
  static long stepsIn(long durationNs) {
    long fastestNs = Long.MAX_VALUE;
    for (int i = 0; i < 200; i++) {
      long start = System.nanoTime();
      Driver.sink = steps(CALIBRATION_STEPS);
      fastestNs = Math.min(fastestNs, System.nanoTime() - start);
    }
    return Math.max(1, durationNs * CALIBRATION_STEPS / fastestNs);
  }
}
