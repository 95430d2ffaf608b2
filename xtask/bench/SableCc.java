import java.io.OutputStream;
import java.io.PrintStream;
import java.lang.reflect.AccessibleObject;
import java.lang.reflect.Constructor;
import java.lang.reflect.InvocationTargetException;
import org.sablecc.sablecc.SableCC;

/**
 * Builds the first LR(0) states of the grammar that its argument names, again and again.
 *
 * <p>A whole run of SableCC takes a minute and has phases, so no two periods of it compare. It
 * prints a dot as it starts on each state, and that is where this class cuts it short.
 */
final class SableCc implements Workload {
  private static final int STATES = 6;

  private final Constructor<?> collection;
  private final Object startItems;
  private boolean atStates;
  private int dots;

  SableCc(String[] arguments) throws Exception {
    System.setOut(
        new PrintStream(OutputStream.nullOutputStream()) {
          @Override
          public void print(String text) {
            onProgress();
          }
        });
    try {
      SableCC.processGrammar(arguments[0], ".");
      throw new IllegalArgumentException("the grammar has too few states");
    } catch (Enough expected) {
      // The grammar is now in SableCC's static tables.
    }

    Class<?> item = internal("LR0Item");
    Class<?> items = internal("LR0ItemSet");
    int start = open(internal("Grammar").getDeclaredField("startProduction")).getInt(null);
    Object first = open(item.getDeclaredConstructor(int.class, int.class)).newInstance(start, 0);
    startItems = open(items.getDeclaredConstructor()).newInstance();
    open(items.getDeclaredMethod("set", item)).invoke(startItems, first);
    collection = open(internal("LR0Collection").getDeclaredConstructor(items));
  }

  @Override
  public long step() throws ReflectiveOperationException {
    dots = 0;
    try {
      collection.newInstance(startItems);
    } catch (InvocationTargetException e) {
      if (!(e.getCause() instanceof Enough)) {
        throw e;
      }
    }
    return dots;
  }

  private void onProgress() {
    if (!atStates) {
      StackWalker stack = StackWalker.getInstance();
      atStates = stack.walk(all -> all.anyMatch(it -> it.getClassName().endsWith("LR0Collection")));
    } else if (++dots == STATES) {
      throw new Enough();
    }
  }

  private static Class<?> internal(String name) throws ClassNotFoundException {
    return Class.forName("org.sablecc.sablecc." + name);
  }

  private static <T extends AccessibleObject> T open(T member) {
    member.setAccessible(true);
    return member;
  }

  private static final class Enough extends Error {
    private static final long serialVersionUID = 1;
  }
}
