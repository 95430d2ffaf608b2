import java.io.File;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;

/** One method takes 50 page faults, one leaves the CPU three times, and one only computes. */
public final class Counters {
  private static final int PAGES = 50;
  private static final int PAGE_BYTES = 4096;

  private Counters() {}

  public static void main(String[] args) throws IOException {
    File path = File.createTempFile("counters", null);
    try (RandomAccessFile file = new RandomAccessFile(path, "rw")) {
      path.delete();
      file.write(new byte[PAGES * PAGE_BYTES]);
      Driver.ready();
      while (Driver.running()) {
        // The first write to each page of a private mapping faults, whatever the page cache holds.
        touchPages(file.getChannel().map(FileChannel.MapMode.PRIVATE, 0, PAGES * PAGE_BYTES));
        napThrice();
        compute();
      }
    }
  }

  static void touchPages(ByteBuffer pages) {
    for (int page = 0; page < PAGES; page++) {
      pages.put(page * PAGE_BYTES, (byte) 1);
    }
  }

  static void napThrice() {
    for (int i = 0; i < 3; i++) {
      Driver.sleep(1);
    }
  }

  static void compute() {
    Driver.spin(3_000_000);
  }
}
