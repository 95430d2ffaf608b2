import java.io.IOException;
import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MutableCallSite;

/**
 * Methods whose entries and exits are easy to mismatch. The argument names the one to call. Every
 * call is logged, with kind 1 if it threw, and with its level or way as the value.
 */
public final class Exits {
  private static final long WORK_NS = 60_000;
  private static final int CALLS_BETWEEN_INVALIDATIONS = 1500;
  private static final int CALLS_PER_THREAD = 60;
  private static final MutableCallSite SITE = new MutableCallSite(constant(0));
  private static final MethodHandle CONSTANT = SITE.dynamicInvoker();

  private Exits() {}

  public static void main(String[] args) throws Throwable {
    Driver.ready();
    for (int round = 0; Driver.running(); round++) {
      switch (args[0]) {
        case "recurse":
          logRecurse(0, round % 5);
          break;
        case "mayThrow":
          logMayThrow(round);
          break;
        case "deoptimised":
          logDeoptimised(round);
          break;
        case "onBriefThread":
          runBriefThread();
          break;
        default:
          throw new IllegalArgumentException(args[0]);
      }
    }
    exitInsideACall();
  }

  static void logRecurse(int level, int deepest) {
    long start = System.nanoTime();
    recurse(level, deepest);
    CallLog.add(0, start, level);
  }

  static void recurse(int level, int deepest) {
    Driver.spin(WORK_NS);
    if (level < deepest) {
      logRecurse(level + 1, deepest);
    }
  }

  static void logMayThrow(int round) {
    long start = System.nanoTime();
    try {
      mayThrow(round % 5);
      CallLog.add(0, start, round % 5);
    } catch (IllegalStateException e) {
      CallLog.add(1, start, round % 5);
    }
  }

  static void mayThrow(int way) {
    Driver.spin(WORK_NS);
    if (way == 1) {
      throw new IllegalStateException("its own");
    } else if (way == 2) {
      fail();
    } else if (way == 3) {
      try {
        fail();
      } catch (IllegalStateException e) {
        Driver.spin(WORK_NS);
      }
    }
  }

  static void fail() {
    throw new IllegalStateException("a callee's");
  }

  static void logDeoptimised(int round) throws Throwable {
    long start = System.nanoTime();
    Driver.sink = deoptimised(round);
    CallLog.add(0, start, 0);
  }

  /** Compiled code depends on the call site's target, which a callee changes under its feet. */
  static int deoptimised(int round) throws Throwable {
    Driver.spin(WORK_NS);
    invalidateAtTimes(round);
    return (int) CONSTANT.invokeExact();
  }

  static void invalidateAtTimes(int round) {
    if (round % CALLS_BETWEEN_INVALIDATIONS == 0) {
      SITE.setTarget(constant(round));
    }
  }

  private static MethodHandle constant(int value) {
    return MethodHandles.constant(int.class, value);
  }

  /** Each thread gets the stack, and so the watched addresses, of the one before. */
  static void runBriefThread() throws InterruptedException {
    Thread thread = new Thread(Exits::logOnBriefThread);
    thread.start();
    thread.join();
  }

  static void logOnBriefThread() {
    for (int i = 0; i < CALLS_PER_THREAD; i++) {
      long start = System.nanoTime();
      onBriefThread(5 * WORK_NS);
      CallLog.add(0, start, 0);
    }
  }

  static void onBriefThread(long durationNs) {
    Driver.spin(durationNs);
  }

  /** This call never ends, so it is not in the log. */
  private static void exitInsideACall() throws IOException {
    Thread thread = new Thread(() -> onBriefThread(Long.MAX_VALUE / 2));
    thread.setDaemon(true);
    thread.start();
    Driver.sleep(50);
    CallLog.save();
  }
}
