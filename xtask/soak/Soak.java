import java.io.InputStream;
import java.nio.charset.StandardCharsets;
import java.util.concurrent.TimeUnit;
import java.util.function.LongUnaryOperator;

/**
 * Loads, heats and discards classes and threads, and checks every result. It prints one line.
 *
 * <p>Arguments: how many seconds to run, and how many classes to load in each.
 */
public final class Soak {
  private static final String TEMPLATE = "Soak$Load0000000";
  private static final int CALLS_PER_CLASS = 300;
  private static final int CLASSES_PER_COLLECTION = 100;
  private static final int STEPS = 1_000;

  private Soak() {}

  public static void main(String[] args) throws Exception {
    long deadline = System.nanoTime() + 1_000_000_000 * Long.parseLong(args[0]);
    long periodNanos = 1_000_000_000 / Long.parseLong(args[1]);
    String template;
    try (InputStream file = Soak.class.getResourceAsStream(TEMPLATE + ".class")) {
      template = new String(file.readAllBytes(), StandardCharsets.ISO_8859_1);
    }
    long expected = heat(new Load0000000());
    int classes = 0;
    while (System.nanoTime() < deadline) {
      long start = System.nanoTime();
      Class<?> copy = new Loader().define(template, String.format("Soak$Load%07d", ++classes));
      LongUnaryOperator load = (LongUnaryOperator) copy.getConstructor().newInstance();
      long[] result = new long[1];
      Thread worker = new Thread(() -> result[0] = heat(load), "worker " + classes);
      worker.start();
      worker.join();
      if (result[0] != expected) {
        throw new AssertionError(copy + " gave " + result[0] + ", not " + expected);
      }
      if (classes % CLASSES_PER_COLLECTION == 0) {
        System.gc();
      }
      TimeUnit.NANOSECONDS.sleep(start + periodNanos - System.nanoTime());
    }
    System.out.println("classes " + classes);
  }

  static long heat(LongUnaryOperator load) {
    long state = 1;
    for (int i = 0; i < CALLS_PER_CLASS; i++) {
      state = load.applyAsLong(state);
    }
    return state;
  }

  /** Each copy has another number in its name. */
  public static final class Load0000000 implements LongUnaryOperator {
    public Load0000000() {}

    @Override
    public long applyAsLong(long seed) {
      long state = seed;
      for (int i = 0; i < STEPS; i++) {
        state ^= state << 13;
        state ^= state >>> 7;
        state ^= state << 17;
      }
      return state;
    }
  }

  private static final class Loader extends ClassLoader {
    Class<?> define(String template, String name) {
      byte[] bytes = template.replace(TEMPLATE, name).getBytes(StandardCharsets.ISO_8859_1);
      return defineClass(name, bytes, 0, bytes.length);
    }
  }
}
