/**
 * A fixed run that makes the compilers inline, speculate and take it back. With -Xbatch, they
 * decide the same every time.
 */
public final class Decisions {
  private static final int CALLS_PER_PHASE = 25_000;

  private Decisions() {}

  public static void main(String[] args) {
    // HotSpot restarts a compilation that is under way when any JVMTI agent arrives.
    Driver.awaitAgent();
    Rule[] rules = {new Doubling(), new Halving(), new Negating()};
    for (int phase = 1; phase <= rules.length; phase++) {
      for (int i = 0; i < CALLS_PER_PHASE; i++) {
        Driver.sink += evaluate(rules[i % phase], i, phase);
      }
    }
    Driver.fact("checksum", Driver.sink);
  }

  static long evaluate(Rule rule, long value, int phase) {
    long result = rule.apply(value) + grind(value);
    return phase == 3 && value % 100 == 0 ? rarely(result) : result;
  }

  static long grind(long state) {
    for (int i = 0; i < 20_000; i++) {
      state = stir(state) + i;
    }
    return state;
  }

  static long stir(long state) {
    return state ^ state >>> 7;
  }

  static long rarely(long value) {
    return value % 1000;
  }

  interface Rule {
    long apply(long value);
  }

  static final class Doubling implements Rule {
    @Override
    public long apply(long value) {
      return value * 2;
    }
  }

  static final class Halving implements Rule {
    @Override
    public long apply(long value) {
      return value / 2;
    }
  }

  static final class Negating implements Rule {
    @Override
    public long apply(long value) {
      return -value;
    }
  }
}
