import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.util.Random;
import java.util.function.LongSupplier;
import java.util.function.LongUnaryOperator;
import java.util.zip.Deflater;

/**
 * Reaches thirteen methods through five call sites. A call's kind says which one ran: three each
 * for the virtual, interface, lambda and method-handle sites, and then a native method. With an
 * argument, it makes another lambda first, which shifts the JVM's numbers for the rest.
 */
public final class Callees {
  private static final Random RANDOM = new Random(1);
  private static final Shape[] SHAPES = {new Circle(), new Square(), new Star()};
  private static final Codec[] CODECS = {new Plain(), new Packed(), new Signed()};
  private static final Deflater DEFLATER = new Deflater(Deflater.BEST_SPEED);
  private static final byte[] INPUT = new byte[2048];
  private static final byte[] OUTPUT = new byte[4096];

  private Callees() {}

  public static void main(String[] args) throws Throwable {
    if (args.length > 0) {
      LongSupplier earlier = System::nanoTime;
      Driver.sink = earlier.getAsLong();
    }
    LongUnaryOperator[] lambdas = {Callees::red, Callees::green, Callees::blue};
    MethodHandle[] handles = {handle("north"), handle("east"), handle("south")};
    RANDOM.nextBytes(INPUT);
    for (int i = 0; i < Driver.WARM_UP_CALLS; i++) {
      round(lambdas, handles, 10, 1);
    }
    long steps = Work.stepsIn(100_000);
    CallLog.clear();
    Driver.ready();
    while (Driver.running()) {
      round(lambdas, handles, steps, INPUT.length);
    }
    CallLog.save();
  }

  static void round(LongUnaryOperator[] lambdas, MethodHandle[] handles, long steps, int bytes)
      throws Throwable {
    int which = RANDOM.nextInt(3);
    long start = System.nanoTime();
    Driver.sink = viaVirtual(SHAPES[which], steps);
    start = logged(which, start);
    Driver.sink = viaInterface(CODECS[which], steps);
    start = logged(3 + which, start);
    Driver.sink = viaLambda(lambdas[which], steps);
    start = logged(6 + which, start);
    Driver.sink = viaHandle(handles[which], steps);
    start = logged(9 + which, start);
    Driver.sink = viaNative(bytes);
    logged(12, start);
  }

  private static long logged(int kind, long start) {
    CallLog.add(kind, start, 0);
    return System.nanoTime();
  }

  static long viaVirtual(Shape shape, long steps) {
    return shape.area(steps);
  }

  static long viaInterface(Codec codec, long steps) {
    return codec.encode(steps);
  }

  static long viaLambda(LongUnaryOperator lambda, long steps) {
    return lambda.applyAsLong(steps);
  }

  static long viaHandle(MethodHandle handle, long steps) throws Throwable {
    return (long) handle.invokeExact(steps);
  }

  static long viaNative(int bytes) {
    DEFLATER.setInput(INPUT, 0, bytes);
    return DEFLATER.deflate(OUTPUT, 0, OUTPUT.length, Deflater.FULL_FLUSH);
  }

  private static MethodHandle handle(String name) throws ReflectiveOperationException {
    MethodType type = MethodType.methodType(long.class, long.class);
    return MethodHandles.lookup().findStatic(Callees.class, name, type);
  }

  static long red(long steps) {
    return Work.steps(steps);
  }

  static long green(long steps) {
    return Work.steps(steps);
  }

  static long blue(long steps) {
    return Work.steps(steps);
  }

  static long north(long steps) {
    return Work.steps(steps);
  }

  static long east(long steps) {
    return Work.steps(steps);
  }

  static long south(long steps) {
    return Work.steps(steps);
  }

  abstract static class Shape {
    abstract long area(long steps);
  }

  static final class Circle extends Shape {
    @Override
    long area(long steps) {
      return Work.steps(steps);
    }
  }

  static final class Square extends Shape {
    @Override
    long area(long steps) {
      return Work.steps(steps);
    }
  }

  static final class Star extends Shape {
    @Override
    long area(long steps) {
      return Work.steps(steps);
    }
  }

  interface Codec {
    long encode(long steps);
  }

  static final class Plain implements Codec {
    @Override
    public long encode(long steps) {
      return Work.steps(steps);
    }
  }

  static final class Packed implements Codec {
    @Override
    public long encode(long steps) {
      return Work.steps(steps);
    }
  }

  static final class Signed implements Codec {
    @Override
    public long encode(long steps) {
      return Work.steps(steps);
    }
  }
}
