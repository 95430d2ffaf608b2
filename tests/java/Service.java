import java.lang.management.ManagementFactory;
import java.lang.management.MemoryPoolMXBean;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.locks.LockSupport;
import java.util.function.IntPredicate;

/**
 * A small service to attach to. It prints nothing but "ready" and "done". Its arguments:
 * "threads=N" adds N threads that serve now and then; "pause=MS" is the rest between requests;
 * "life=MS" ends it by the clock, once it has served "requests=N"; "churn" renames, collects and
 * starts threads; and "metaspace" keeps the size of the Metaspace in a thread's name, where a test
 * can read it at any time.
 */
public final class Service {
  private Service() {}

  public static void main(String[] args) {
    List<String> words = Arrays.asList(args);
    for (int i = 0; i < option(words, "threads=", 0); i++) {
      Thread worker = new Thread(null, Service::serveSeldom, "worker " + i, 256 << 10);
      worker.setDaemon(true);
      worker.start();
    }
    long pauseNs = option(words, "pause=", 1) * 1_000_000;
    long lifeNs = option(words, "life=", 0) * 1_000_000;
    long requests = option(words, "requests=", 0);
    long startNs = System.nanoTime();
    IntPredicate goesOn = round ->
        lifeNs == 0 ? Driver.running() : round < requests || System.nanoTime() - startNs < lifeNs;
    Driver.ready();
    for (int round = 0; goesOn.test(round); round++) {
      serve();
      LockSupport.parkNanos(pauseNs);
      if (words.contains("churn") && round % 50 == 0) {
        Thread.currentThread().setName("the main thread in round " + round);
        new Thread(System::gc, "collector \ud83d\ude00 " + round).start();
      }
      if (words.contains("metaspace")) {
        Thread.currentThread().setName("kB " + metaspaceBytes() / 1000);
      }
    }
    System.out.println("done");
  }

  private static long option(List<String> words, String prefix, long otherwise) {
    for (String word : words) {
      if (word.startsWith(prefix)) {
        return Long.parseLong(word.substring(prefix.length()));
      }
    }
    return otherwise;
  }

  private static long metaspaceBytes() {
    for (MemoryPoolMXBean pool : ManagementFactory.getMemoryPoolMXBeans()) {
      if (pool.getName().equals("Metaspace")) {
        return pool.getUsage().getUsed();
      }
    }
    throw new IllegalStateException("there is no Metaspace");
  }

  private static void serveSeldom() {
    while (true) {
      Driver.sleep(1000);
      serve();
    }
  }

  static void serve() {
    long state = Driver.sink | 1;
    for (int i = 0; i < 1000; i++) {
      state = step(state);
    }
    Driver.sink = state;
  }

  private static long step(long seed) {
    long state = seed;
    for (int i = 0; i < 50; i++) {
      state ^= state << 13;
      state ^= state >>> 7;
      state ^= state << 17;
    }
    return state;
  }
}
