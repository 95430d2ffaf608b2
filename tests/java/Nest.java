import java.io.IOException;

/**
 * A request of three nested levels, whose four leaves each do fixed work for as many microseconds
 * as the argument says. Requests are logged.
 */
public final class Nest {
  private static long steps = 20;

  private Nest() {}

  public static void main(String[] args) throws IOException {
    for (int i = 0; i < Driver.WARM_UP_CALLS; i++) {
      Driver.sink = request();
    }
    steps = Work.stepsIn(1000 * Long.parseLong(args[0]));
    Driver.ready();
    while (Driver.running()) {
      long start = System.nanoTime();
      long result = request();
      CallLog.add(0, start, System.nanoTime(), 0);
      Driver.sink = result;
    }
    CallLog.save();
  }

  static long request() {
    return parse() + execute() + render();
  }

  static long parse() {
    return Work.steps(steps);
  }

  static long execute() {
    return lookup() + lookup();
  }

  static long lookup() {
    return Work.steps(steps);
  }

  static long render() {
    return Work.steps(steps);
  }
}
