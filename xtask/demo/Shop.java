import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Random;
import java.util.TreeMap;

/**
 * What `cargo xtask run` traces where no JVM is running: a shop with three faults to find.
 *
 * <p>One order in fifty is a bulk order, and checking it for duplicates is quadratic. Looking up a
 * customer gets slower as the shop runs. Now and then an invoice waits for a lock.
 */
final class Shop {
  private static final Object LEDGER = new Object();
  private static final int PRODUCTS = 50_000;

  private final Random random = new Random(1);
  private final TreeMap<Integer, Integer> prices = new TreeMap<>();
  private final List<String> customers = new ArrayList<>();
  private long revenue;

  private Shop() {
    for (int product = 0; product < PRODUCTS; product++) {
      prices.put(product, 100 + random.nextInt(9900));
    }
  }

  public static void main(String[] arguments) {
    Thread auditor = new Thread(Shop::audit, "auditor");
    auditor.setDaemon(true);
    auditor.start();

    Shop shop = new Shop();
    long deadlineNs = System.nanoTime() + Long.parseLong(arguments[0]) * 1_000_000_000L;
    int orders = 0;
    while (System.nanoTime() < deadlineNs) {
      shop.serve(orders++);
    }
    System.out.println("The shop served " + orders + " orders for " + shop.revenue + " cents.");
  }

  private void serve(int order) {
    List<Integer> items = new ArrayList<>();
    for (int left = random.nextInt(50) == 0 ? 2000 : 100; left > 0; left--) {
      items.add(random.nextInt(PRODUCTS));
    }
    int customer = findCustomer("customer " + order / 10);
    invoice(customer, withoutDuplicates(items));
  }

  private int findCustomer(String name) {
    for (int index = 0; index < customers.size(); index++) {
      if (customers.get(index).equals(name)) {
        return index;
      }
    }
    customers.add(name);
    return customers.size() - 1;
  }

  private static List<Integer> withoutDuplicates(List<Integer> items) {
    List<Integer> distinct = new ArrayList<>();
    for (Integer item : items) {
      if (!distinct.contains(item)) {
        distinct.add(item);
      }
    }
    return distinct;
  }

  private void invoice(int customer, List<Integer> items) {
    Collections.sort(items);
    long total = 0;
    for (Integer item : items) {
      total += prices.get(item);
    }
    synchronized (LEDGER) {
      revenue += customer % 10 == 0 ? total * 9 / 10 : total;
    }
  }

  private static void audit() {
    try {
      while (true) {
        Thread.sleep(100);
        synchronized (LEDGER) {
          Thread.sleep(5);
        }
      }
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
    }
  }
}
