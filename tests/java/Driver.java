import java.io.IOException;
import java.io.UncheckedIOException;

/**
 * The life of a test program: it warms up, prints "ready", and works until its standard input is
 * closed.
 *
 * <pre>
 * warmUp();
 * Driver.ready();
 * while (Driver.running()) { work(); }
 * </pre>
 */
final class Driver {
  /** Enough for C2 to compile a method, tiered or not. */
  static final int WARM_UP_CALLS = 20_000;

  private static volatile boolean running = true;

  /** Results go here, so that the compiler cannot drop the work behind them. */
  static volatile long sink;

  private Driver() {}

  static void ready() {
    Thread reader = new Thread(Driver::awaitEndOfInput, "input reader");
    reader.setDaemon(true);
    reader.start();
    System.out.println("ready");
  }

  /** If trace4j launched the program, waits until its agent has been loaded. */
  static void awaitAgent() {
    while (System.getenv("TRACE4J_LAUNCH") != null && !hasThread("trace4j")) {
      sleep(10);
    }
  }

  private static boolean hasThread(String name) {
    for (Thread thread : Thread.getAllStackTraces().keySet()) {
      if (thread.getName().equals(name)) {
        return true;
      }
    }
    return false;
  }

  static boolean running() {
    return running;
  }

  /** Prints a line that the test reads back by its name. */
  static void fact(String name, Object value) {
    System.out.println(name + " " + value);
  }

  /** Stays on the CPU for this long by the clock. */
  static void spin(long durationNs) {
    long deadline = System.nanoTime() + durationNs;
    while (System.nanoTime() < deadline) {
      // Reading the clock is the work.
    }
  }

  static void sleep(long durationMs) {
    try {
      Thread.sleep(durationMs);
    } catch (InterruptedException e) {
      throw new IllegalStateException(e);
    }
  }

  private static void awaitEndOfInput() {
    try {
      while (System.in.read() >= 0) {
        // Only the end matters.
      }
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    } finally {
      running = false;
    }
  }
}
