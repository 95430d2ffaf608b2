import java.io.IOException;

/** Calls a method of 20 µs that has more returns than a thread has debug registers. */
public final class Returns {
  private Returns() {}

  public static void main(String[] args) throws IOException {
    for (int i = 0; i < Driver.WARM_UP_CALLS; i++) {
      logged(i, 100);
    }
    CallLog.clear();
    Driver.ready();
    for (int i = 0; Driver.running(); i++) {
      logged(i, 20_000);
    }
    CallLog.save();
  }

  static void logged(int way, long durationNs) {
    long start = System.nanoTime();
    long result = choose(way, durationNs);
    CallLog.add(0, start, System.nanoTime(), 0);
    Driver.sink = result;
  }

  static long choose(int way, long durationNs) {
    Driver.spin(durationNs);
    switch (way % 5) {
      case 0:
        return way + 1;
      case 1:
        return way * 3;
      case 2:
        return way ^ 5;
      case 3:
        return way - 7;
      default:
        return way;
    }
  }
}
