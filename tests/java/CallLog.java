import java.io.FileOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;

/**
 * A program's own account of its calls, on the clock that trace4j uses too. It is saved to the file
 * in the property call.log, as four little-endian longs a call.
 */
final class CallLog {
  private static long[] words = new long[1 << 20];
  private static int used;

  private CallLog() {}

  /** Logs a call that has just ended. Each program says what its kinds and values mean. */
  static void add(int kind, long startNs, long value) {
    add(kind, startNs, System.nanoTime(), value);
  }

  static synchronized void add(int kind, long startNs, long endNs, long value) {
    if (used == words.length) {
      words = Arrays.copyOf(words, 2 * used);
    }
    words[used++] = kind;
    words[used++] = startNs;
    words[used++] = endNs;
    words[used++] = value;
  }

  /** Forgets the warm-up. */
  static synchronized void clear() {
    used = 0;
  }

  static synchronized void save() throws IOException {
    String path = System.getProperty("call.log");
    if (path == null) {
      return;
    }
    ByteBuffer bytes = ByteBuffer.allocate(Long.BYTES * used).order(ByteOrder.LITTLE_ENDIAN);
    bytes.asLongBuffer().put(words, 0, used);
    try (OutputStream file = new FileOutputStream(path)) {
      file.write(bytes.array());
    }
  }
}
