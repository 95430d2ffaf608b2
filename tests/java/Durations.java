import java.io.IOException;

/**
 * Calls one method of known duration again and again, and logs every call.
 *
 * <p>Arguments: "spin" (by the clock) or "work" (a fixed count of steps), and the microseconds.
 */
public final class Durations {
  private static final int WARM_UP_CALLS = 20_000;
  private static final int STEPS_PER_ROUND = 10;

  private Durations() {}

  public static void main(String[] args) throws IOException {
    boolean byClock = args[0].equals("spin");
    long durationNs = 1000 * Long.parseLong(args[1]);
    for (int i = 0; i < WARM_UP_CALLS; i++) {
      outer(byClock, byClock ? 200 : 2);
    }
    long amount = byClock ? durationNs : roundsIn(durationNs);
    CallLog.clear();
    Driver.ready();
    while (Driver.running()) {
      outer(byClock, amount); // line: main
    }
    CallLog.save();
  }

  static void outer(boolean byClock, long amount) {
    long result;
    long start = System.nanoTime();
    if (byClock) {
      result = spin(amount); // line: spin
    } else {
      result = work(amount); // line: work
    }
    CallLog.add(0, start, 0);
    Driver.sink = result;
  }

  static long spin(long durationNs) {
    long now = System.nanoTime();
    long deadline = now + durationNs;
    while (now < deadline) {
      now = System.nanoTime();
    }
    return now;
  }

  /** The loop is in a callee, so that it lies far from this method's breakpoints. */
  static long work(long rounds) {
    return steps(rounds * STEPS_PER_ROUND) + 1;
  }

  static long steps(long count) {
    long state = count | 1;
    for (long i = 0; i < count; i++) {
      state ^= state << 13;
      state ^= state >>> 7;
      state ^= state << 17;
    }
    return state;
  }

  private static long roundsIn(long durationNs) {
    int rounds = 500;
    long fastestNs = Long.MAX_VALUE;
    for (int i = 0; i < 200; i++) {
      long start = System.nanoTime();
      Driver.sink = work(rounds);
      fastestNs = Math.min(fastestNs, System.nanoTime() - start);
    }
    return Math.max(1, durationNs * rounds / fastestNs);
  }
}
