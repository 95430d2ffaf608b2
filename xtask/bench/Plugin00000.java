import java.util.function.LongUnaryOperator;

/** The class that {@link Plugins} copies. */
public final class Plugin00000 implements LongUnaryOperator {
  @Override
  public long applyAsLong(long value) {
    return value * 31 + 1;
  }
}
