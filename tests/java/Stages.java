import java.lang.management.ManagementFactory;
import java.lang.management.ThreadMXBean;

/**
 * Known phases. Of each round's 10 ms of CPU time, {@code parse} takes 50%, {@code check} 30% and
 * {@code emit} 19%. {@code log} is too small to be one, and {@code step} too fine. Only
 * {@code emit} allocates.
 */
public final class Stages {
  private static final ThreadMXBean THREADS = ManagementFactory.getThreadMXBean();
  private static volatile byte[] output;

  private Stages() {}

  public static void main(String[] args) {
    for (int call = 0; call < Driver.WARM_UP_CALLS; call++) {
      work(0);
    }
    Driver.ready();
    while (Driver.running()) {
      parse();
      check();
      emit();
      log();
    }
  }

  static void parse() {
    work(5000);
  }

  static void check() {
    work(3000);
  }

  static void emit() {
    output = new byte[16_384];
    work(1900);
  }

  static void log() {
    work(100);
  }

  /** By the thread's CPU clock, so that the shares hold on a busy host too. */
  static void work(long durationUs) {
    long deadline = THREADS.getCurrentThreadCpuTime() + durationUs * 1000;
    long state = deadline;
    do {
      for (int round = 0; round < 2000; round++) {
        state = step(state);
      }
    } while (THREADS.getCurrentThreadCpuTime() < deadline);
    Driver.sink = state;
  }

  static long step(long state) {
    return state * 6364136223846793005L + (state >>> 29);
  }
}
