/** Spends its time at the end of a chain of five calls. */
public final class Chain {
  private Chain() {}

  public static void main(String[] args) {
    for (int i = 0; i < Driver.WARM_UP_CALLS; i++) {
      Driver.sink = first(20);
    }
    Driver.ready();
    while (Driver.running()) {
      Driver.sink = first(20_000); // line: first
    }
  }

  static long first(long steps) {
    return second(steps) + 1; // line: second
  }

  static long second(long steps) {
    return third(steps) + 2; // line: third
  }

  static long third(long steps) {
    return fourth(steps) + 3; // line: fourth
  }

  static long fourth(long steps) {
    return fifth(steps) + 4; // line: fifth
  }

  static long fifth(long steps) {
    long state = steps | 1;
    for (long i = 0; i < steps; i++) {
      state ^= state << 13;
      state ^= state >>> 7;
    }
    return state;
  }
}
