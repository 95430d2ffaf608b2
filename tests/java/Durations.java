import java.io.IOException;

/**
 * Calls two methods of known duration in turn: one spins by the clock (kind 0), and one does fixed
 * work (kind 1, whose value is the count of steps). The argument is their duration in microseconds.
 */
public final class Durations {
  private Durations() {}

  public static void main(String[] args) throws IOException {
    long durationNs = 1000 * Long.parseLong(args[0]);
    for (int i = 0; i < Driver.WARM_UP_CALLS; i++) {
      outer(300, 20);
    }
    long steps = Work.stepsIn(durationNs);
    CallLog.clear();
    Driver.ready();
    while (Driver.running()) {
      outer(durationNs, steps); // line: outer
    }
    CallLog.save();
  }

  static void outer(long durationNs, long steps) {
    long start = System.nanoTime();
    long result = spin(durationNs); // line: spin
    long between = System.nanoTime();
    result += work(steps); // line: work
    long end = System.nanoTime();
    CallLog.add(0, start, between, 0);
    CallLog.add(1, between, end, steps);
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

  static long work(long steps) {
    return Work.steps(steps) + 1;
  }
}
