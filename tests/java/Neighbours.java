/** Spends its time in a counted loop, inlined between two copies of a method that makes a call. */
public final class Neighbours {
  private static int rounds = 100;

  private Neighbours() {}

  public static void main(String[] args) {
    for (int i = 0; i < Driver.WARM_UP_CALLS; i++) {
      host();
    }
    rounds = 1_000_000;
    Driver.ready();
    while (Driver.running()) {
      host();
    }
  }

  static void host() {
    bystander(0);
    bystander(looping());
  }

  static long looping() {
    long value = 7;
    for (int round = 0; round < rounds; round++) {
      value ^= value << 13;
      value ^= value >>> 7;
    }
    return value;
  }

  static void bystander(long value) {
    keep(value);
  }

  static void keep(long value) {
    Driver.sink = value;
  }
}
