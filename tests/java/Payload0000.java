import java.util.function.LongUnaryOperator;

/** The class that {@link Unloading} copies. Inlining makes its compiled code several KB long. */
public final class Payload0000 implements LongUnaryOperator {
  @Override
  public long applyAsLong(long steps) {
    long state = four(four(four(four(four(four(four(four(steps))))))));
    for (long i = 0; i < steps; i++) {
      state ^= state << 13;
      state ^= state >>> 7;
    }
    return state;
  }

  private static long four(long state) {
    return one(one(one(one(state))));
  }

  private static long one(long state) {
    return state < 0 ? ~state : state * 31 + 7;
  }
}
