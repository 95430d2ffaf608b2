/** One call of {@code handle} in eight enters {@code rebuildCache}, through an interface. */
public final class Cause {
  private static final long MICROSECOND = 1000;

  private Cause() {}

  interface Cache {
    void rebuildCache();
  }

  static final class Prices implements Cache {
    @Override
    public void rebuildCache() {
      Driver.spin(8000 * MICROSECOND);
    }
  }

  static final class Stock implements Cache {
    @Override
    public void rebuildCache() {
      Driver.spin(9000 * MICROSECOND);
    }
  }

  public static void main(String[] args) {
    Cache[] caches = {new Prices(), new Prices(), new Stock()};
    Driver.ready();
    for (int request = 0; Driver.running(); request++) {
      handle(caches[request % caches.length], request % 8 == 5);
    }
  }

  static void handle(Cache cache, boolean stale) {
    if (stale) {
      cache.rebuildCache();
    }
    lookUp();
  }

  static void lookUp() {
    Driver.spin(500 * MICROSECOND);
  }
}
