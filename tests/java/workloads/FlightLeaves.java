import java.io.IOException;
import java.nio.file.Path;
import jdk.jfr.consumer.RecordedEvent;
import jdk.jfr.consumer.RecordedFrame;
import jdk.jfr.consumer.RecordingFile;

/** Prints, for each execution sample in a JFR file, the method whose machine code was running. */
public final class FlightLeaves {
  private FlightLeaves() {}

  public static void main(String[] args) throws IOException {
    for (RecordedEvent event : RecordingFile.readAllEvents(Path.of(args[0]))) {
      if (event.getEventType().getName().equals("jdk.ExecutionSample")) {
        event.getStackTrace().getFrames().stream()
            .filter(frame -> !frame.getType().equals("Inlined"))
            .findFirst()
            .ifPresent(frame -> System.out.println(name(frame)));
      }
    }
  }

  private static String name(RecordedFrame frame) {
    return frame.getMethod().getType().getName() + "." + frame.getMethod().getName();
  }
}
