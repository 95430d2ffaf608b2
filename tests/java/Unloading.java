import java.lang.management.ManagementFactory;
import java.net.URL;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.util.function.LongUnaryOperator;

/**
 * Loads, heats and discards 2,000 copies of a class, each under its own name and loader. The time
 * of each copy is logged, with its number as the value.
 */
public final class Unloading {
  private static final int COPIES = 2000;
  private static final int COPIES_PER_COLLECTION = 50;
  private static final String TEMPLATE = "Payload0000";

  private Unloading() {}

  public static void main(String[] args) throws Exception {
    URL location = Unloading.class.getResource(TEMPLATE + ".class");
    byte[] template = Files.readAllBytes(Paths.get(location.toURI()));
    Driver.ready();
    for (int number = 1; number <= COPIES; number++) {
      long start = System.nanoTime();
      Class<?> copy = new Loader().define(template, String.format("Payload%04d", number));
      heat((LongUnaryOperator) copy.getConstructor().newInstance());
      CallLog.add(0, start, number);
      if (number % COPIES_PER_COLLECTION == 0) {
        System.gc();
        Driver.fact("discarded", number);
      }
    }
    Driver.fact("unloaded", ManagementFactory.getClassLoadingMXBean().getUnloadedClassCount());
    CallLog.save();
    while (Driver.running()) {
      Driver.sleep(10);
    }
  }

  /** First often enough to have it compiled, and then for long enough to have it sampled. */
  static void heat(LongUnaryOperator payload) {
    for (int i = 0; i < 300; i++) {
      Driver.sink = payload.applyAsLong(1);
    }
    for (int i = 0; i < 20; i++) {
      Driver.sink = payload.applyAsLong(20_000);
    }
  }

  private static final class Loader extends ClassLoader {
    Class<?> define(byte[] template, String name) {
      String text = new String(template, StandardCharsets.ISO_8859_1).replace(TEMPLATE, name);
      byte[] bytes = text.getBytes(StandardCharsets.ISO_8859_1);
      return defineClass(name, bytes, 0, bytes.length);
    }
  }
}
