/** Works below as many frames of {@code descend} as its argument says. */
public final class Depths {
  private Depths() {}

  public static void main(String[] args) {
    int depth = Integer.parseInt(args[0]);
    for (int i = 0; i < 1000; i++) {
      descend(20, 0);
    }
    Driver.ready();
    while (Driver.running()) {
      descend(depth, 50);
    }
  }

  static int descend(int frames, int calls) {
    if (frames > 1) {
      return descend(frames - 1, calls) + 1;
    }
    for (int i = 0; i < calls; i++) {
      bottom();
    }
    return 1;
  }

  static void bottom() {
    Driver.sink = Work.steps(50_000);
  }
}
