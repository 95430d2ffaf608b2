/**
 * Two loops of fixed work, whose time goes to one division. The argument multiplies the work of
 * {@code changing}; {@code steady} stays as it is.
 */
public final class Crunch {
  private static final int ROUNDS = 20_000;

  private Crunch() {}

  public static void main(String[] args) {
    int factor = Integer.parseInt(args[0]);
    for (int call = 0; call < Driver.WARM_UP_CALLS; call++) {
      Driver.sink = changing(50) + steady(50);
    }
    Driver.ready();
    while (Driver.running()) {
      Driver.sink = changing(factor * ROUNDS) + steady(ROUNDS);
    }
  }

  static long changing(int rounds) {
    long state = 1;
    for (int round = 0; round < rounds; round++) {
      state = divide(state);
    }
    return state;
  }

  static long steady(int rounds) {
    long state = 2;
    for (int round = 0; round < rounds; round++) {
      state = divide(state);
    }
    return state;
  }

  static long divide(long state) {
    return Long.MAX_VALUE / (state % 1000 + 3); // line: division
  }
}
