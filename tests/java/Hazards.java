import java.io.File;
import java.io.IOException;
import java.io.RandomAccessFile;

/**
 * Methods that a breakpoint can slow without ever firing. The argument is "loop", for a tight loop
 * next to the method's exit, or "file", for a method that reads a file.
 */
public final class Hazards {
  private static final int LOOP_STEPS = 60_000;
  private static final int BLOCKS = 16;
  private static final byte[] BLOCK = new byte[8192];

  private Hazards() {}

  public static void main(String[] args) throws IOException {
    boolean loops = args[0].equals("loop");
    File path = File.createTempFile("hazards", null);
    try (RandomAccessFile file = new RandomAccessFile(path, "rw")) {
      path.delete();
      file.write(new byte[BLOCKS * BLOCK.length]);
      for (int i = 0; i < Driver.WARM_UP_CALLS; i++) {
        logged(loops, file, loops ? 100 : 1);
      }
      CallLog.clear();
      Driver.ready();
      while (Driver.running()) {
        logged(loops, file, loops ? LOOP_STEPS : BLOCKS);
      }
    }
    CallLog.save();
  }

  static void logged(boolean loops, RandomAccessFile file, int amount) throws IOException {
    long start = System.nanoTime();
    long result = loops ? tightLoop(amount) : readFile(file, amount);
    CallLog.add(0, start, System.nanoTime(), 0);
    Driver.sink = result;
  }

  static long tightLoop(long steps) {
    long state = 1;
    do {
      state += state >>> 3 ^ steps;
    } while (--steps != 0);
    return state;
  }

  static long readFile(RandomAccessFile file, int blocks) throws IOException {
    long bytes = 0;
    file.seek(0);
    for (int i = 0; i < blocks; i++) {
      bytes += file.read(BLOCK);
    }
    return bytes;
  }
}
