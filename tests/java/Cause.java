/** One call of {@code handle} in eight enters {@code rebuildCache}, through an interface. */
public final class Cause {
  private Cause() {}

  interface Cache {
    void rebuildCache();
  }

  static final class Prices implements Cache {
    @Override
    public void rebuildCache() {
      Stages.work(8000);
    }
  }

  static final class Stock implements Cache {
    @Override
    public void rebuildCache() {
      Stages.work(9000);
    }
  }

  public static void main(String[] args) {
    Cache[] caches = {new Prices(), new Prices(), new Stock()};
    lookUp();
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
    Stages.work(500);
  }
}
