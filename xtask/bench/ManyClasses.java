import java.util.function.LongUnaryOperator;

/** Has 50,000 classes that one pattern matches, and calls a few of them. */
final class ManyClasses implements Workload {
  private static final int CLASSES = 50_000;

  private final LongUnaryOperator[] plugins = new LongUnaryOperator[CLASSES];

  ManyClasses(String[] arguments) throws Exception {
    Plugins loader = new Plugins();
    for (int number = 0; number < CLASSES; number++) {
      plugins[number] = loader.define(number + 1);
    }
  }

  @Override
  public long step() {
    long value = 7;
    for (int number = 0; number < CLASSES; number += 500) {
      value = Spin.work(plugins[number].applyAsLong(value));
    }
    return value;
  }
}
