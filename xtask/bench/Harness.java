import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;

/**
 * Keeps one workload running for `cargo xtask bench`: Harness CLASS [ARGUMENT...].
 *
 * <p>It takes commands on its standard input, and obeys them between two steps, so that a period
 * always holds whole steps. Each is answered with "nanoTime steps counters...".
 *
 * <ul>
 *   <li>"work": step without pause. The harness starts idle.
 *   <li>"idle": stop stepping.
 *   <li>A number: the rate of a load.
 * </ul>
 */
final class Harness {
  private Harness() {}

  public static void main(String[] arguments) throws Exception {
    PrintStream answers = System.out;
    Object rest = Arrays.copyOfRange(arguments, 1, arguments.length);
    Class<? extends Workload> type = Class.forName(arguments[0]).asSubclass(Workload.class);
    Workload workload = type.getDeclaredConstructor(String[].class).newInstance(rest);
    long checksum = workload.step();

    BlockingQueue<String> commands = new LinkedBlockingQueue<>();
    Thread reader = new Thread(() -> readCommands(commands), "commands");
    reader.setDaemon(true);
    reader.start();
    boolean working = false;
    long steps = 0;
    while (true) {
      String command = working ? commands.poll() : commands.take();
      if (command != null) {
        working = command.equals("work");
        if (!working && !command.equals("idle")) {
          workload.pace(Long.parseLong(command));
        }
        answers.println(System.nanoTime() + " " + steps + " " + workload.counters());
      } else if (workload.step() == checksum) {
        steps++;
      } else {
        System.err.println(arguments[0] + " gave another result after " + steps + " steps");
        System.exit(1);
      }
    }
  }

  private static void readCommands(BlockingQueue<String> commands) {
    InputStreamReader input = new InputStreamReader(System.in, StandardCharsets.UTF_8);
    new BufferedReader(input).lines().forEach(commands::add);
    System.exit(0);
  }
}
