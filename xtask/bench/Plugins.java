import java.io.IOException;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;
import java.util.function.LongUnaryOperator;

/** A class loader that defines numbered copies of one class. */
final class Plugins extends ClassLoader {
  private static final String ORIGINAL = "Plugin00000";

  private final String bytes;

  Plugins() throws IOException {
    try (InputStream file = getSystemResourceAsStream(ORIGINAL + ".class")) {
      bytes = new String(file.readAllBytes(), StandardCharsets.ISO_8859_1);
    }
  }

  LongUnaryOperator define(int number) throws ReflectiveOperationException {
    String name = String.format("Plugin%05d", number);
    byte[] copy = bytes.replace(ORIGINAL, name).getBytes(StandardCharsets.ISO_8859_1);
    Class<?> type = defineClass(name, copy, 0, copy.length);
    return (LongUnaryOperator) type.getConstructor().newInstance();
  }
}
