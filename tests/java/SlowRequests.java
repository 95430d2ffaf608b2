import java.io.IOException;
import java.nio.channels.Selector;
import java.util.Timer;
import java.util.TimerTask;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.LockSupport;

/**
 * Serves requests of 50 µs until its input ends, and logs each. Every 120 ms or so one takes 70 to
 * 90 ms: kind 1 computes, 2 sleeps, and 3 ends in a callee's exception. The argument says where:
 *
 * <ul>
 *   <li>"pool": on 16 threads that share 5,000 requests a second.
 *   <li>"saturated": on two threads of a pool that always has work.
 *   <li>"chatty": the same, and each request first waits for a moment.
 *   <li>"loop": on a thread that never idles.
 *   <li>"events": in an event loop, whose idle waits in a selector are short.
 *   <li>"client": in a loop that pauses briefly between requests.
 *   <li>"healthy": none, among timers and threads that poll.
 *   <li>"fresh": each slow one on a thread of its own.
 *   <li>"incident": none, but 500 requests wait for a monitor that "refresher" holds for 2 s.
 *   <li>"deadlock": none, and two threads are in a deadlock from the start.
 *   <li>"initialiser": none, but a class takes 200 ms to initialise.
 * </ul>
 */
public final class SlowRequests {
  private static final long MILLISECOND = 1_000_000;
  private static final Object FIRST = new Object();
  private static final Object SECOND = new Object();

  private static long nextSlowNs = Long.MAX_VALUE;
  private static int slowRequests;
  private static long firstWaitNs;

  private SlowRequests() {}

  private static final class Tables {
    static {
      Driver.spin(200 * MILLISECOND);
    }

    static void load() {}
  }

  public static void main(String[] args) throws InterruptedException, IOException {
    for (int i = 0; i < Driver.WARM_UP_CALLS; i++) {
      serve(0);
    }
    CallLog.clear();
    nextSlowNs = 0;
    switch (args[0]) {
      case "pool":
        pool();
        break;
      case "saturated":
        saturated();
        break;
      case "chatty":
        firstWaitNs = 20_000;
        saturated();
        break;
      case "loop":
        loop();
        break;
      case "events":
        eventLoop();
        break;
      case "client":
        client();
        break;
      case "healthy":
        healthy();
        break;
      case "fresh":
        threadForEach();
        break;
      case "incident":
        incident();
        break;
      case "deadlock":
        deadlock();
        break;
      case "initialiser":
        initialiser();
        break;
      default:
        throw new IllegalArgumentException(args[0]);
    }
    CallLog.save();
  }

  private static synchronized int nextKind() {
    long nowNs = System.nanoTime();
    if (nowNs < nextSlowNs) {
      return 0;
    }
    nextSlowNs = nowNs + ThreadLocalRandom.current().nextLong(100, 140) * MILLISECOND;
    return 1 + slowRequests++ % 3;
  }

  private static void pool() throws InterruptedException {
    ExecutorService pool = Executors.newFixedThreadPool(16);
    for (int i = 0; i < 16; i++) {
      pool.execute(() -> {});
    }
    Driver.ready();
    for (long dueNs = System.nanoTime(); Driver.running(); ) {
      dueNs += (long) (-200_000 * Math.log(1 - ThreadLocalRandom.current().nextDouble()));
      LockSupport.parkNanos(dueNs - System.nanoTime());
      int kind = nextKind();
      pool.execute(() -> serve(kind));
    }
    finish(pool);
  }

  private static void finish(ExecutorService pool) throws InterruptedException {
    pool.shutdown();
    pool.awaitTermination(1, TimeUnit.MINUTES);
  }

  private static void saturated() throws InterruptedException {
    ExecutorService pool = Executors.newFixedThreadPool(2);
    for (int i = 0; i < 8; i++) {
      keepAsking(pool);
    }
    Driver.ready();
    idleUntilTheEnd();
    Driver.sleep(100);
    finish(pool);
  }

  private static void keepAsking(ExecutorService pool) {
    pool.execute(
        () -> {
          serve(nextKind());
          if (Driver.running()) {
            keepAsking(pool);
          }
        });
  }

  private static void loop() {
    Driver.ready();
    while (Driver.running()) {
      serve(nextKind());
    }
  }

  private static void eventLoop() throws IOException {
    try (Selector selector = Selector.open()) {
      Driver.ready();
      while (Driver.running()) {
        serve(nextKind());
        selector.select(3);
      }
    }
  }

  private static void client() {
    Driver.ready();
    while (Driver.running()) {
      serve(nextKind());
      Driver.sleep(3);
    }
  }

  private static void healthy() {
    for (long periodMs : new long[] {300, 2000}) {
      TimerTask nothing =
          new TimerTask() {
            @Override
            public void run() {}
          };
      new Timer(true).schedule(nothing, 0, periodMs);
      new Thread(() -> poll(periodMs)).start();
    }
    Driver.ready();
    poll(100);
  }

  private static void poll(long periodMs) {
    while (Driver.running()) {
      Driver.spin(2 * MILLISECOND);
      Driver.sleep(periodMs);
    }
  }

  private static void threadForEach() throws InterruptedException {
    Driver.ready();
    while (Driver.running()) {
      int kind = 1 + slowRequests++ % 3;
      new Thread(() -> serve(kind)).start();
      Thread.sleep(120);
    }
  }

  private static void incident() throws InterruptedException {
    ExecutorService pool = Executors.newFixedThreadPool(500);
    for (int i = 0; i < 500; i++) {
      pool.execute(() -> {});
    }
    Driver.ready();
    Driver.sleep(2500);
    CountDownLatch isHeld = new CountDownLatch(1);
    new Thread(() -> refresh(isHeld), "refresher").start();
    isHeld.await();
    for (int i = 0; i < 500; i++) {
      pool.execute(SlowRequests::lookUp);
    }
    idleUntilTheEnd();
    finish(pool);
  }

  private static void refresh(CountDownLatch isHeld) {
    synchronized (FIRST) {
      isHeld.countDown();
      Driver.sleep(2000);
    }
  }

  private static void lookUp() {
    long start = System.nanoTime();
    synchronized (FIRST) {
      Driver.sink++;
    }
    CallLog.add(4, start, 0);
  }

  private static void deadlock() {
    Thread[] threads = {
      new Thread(() -> transfer(FIRST, SECOND), "debit"),
      new Thread(() -> transfer(SECOND, FIRST), "credit")
    };
    for (Thread thread : threads) {
      thread.setDaemon(true);
      thread.start();
    }
    Driver.sleep(300);
    Driver.ready();
    idleUntilTheEnd();
  }

  private static void transfer(Object from, Object to) {
    synchronized (from) {
      Driver.sleep(100);
      synchronized (to) {
        Driver.sink++;
      }
    }
  }

  private static void initialiser() throws InterruptedException {
    Driver.ready();
    for (int round = 0; Driver.running(); round++) {
      Thread.sleep(100);
      if (round == 15) {
        long start = System.nanoTime();
        Tables.load();
        CallLog.add(1, start, 0);
      }
    }
  }

  private static void idleUntilTheEnd() {
    while (Driver.running()) {
      Driver.sleep(100);
    }
  }

  static void serve(int kind) {
    long start = System.nanoTime();
    try {
      handle(kind, ThreadLocalRandom.current().nextLong(70, 90));
    } catch (IllegalStateException e) {
      Driver.sink++;
    }
    CallLog.add(kind, start, 0);
  }

  static void handle(int kind, long slowMs) {
    if (firstWaitNs != 0) {
      LockSupport.parkNanos(firstWaitNs);
    }
    Driver.spin(50_000);
    if (kind == 1) {
      Driver.spin(slowMs * MILLISECOND);
    } else if (kind != 0) {
      callBackend(slowMs, kind == 3);
    }
  }

  static void callBackend(long waitMs, boolean fails) {
    Driver.sleep(waitMs);
    if (fails) {
      throw new IllegalStateException("timed out");
    }
  }
}
