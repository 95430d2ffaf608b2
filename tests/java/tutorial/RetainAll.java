import java.util.ArrayList;
import java.util.Collection;
import java.util.HashSet;
import java.util.List;
import org.apache.commons.collections.BidiMap;
import org.apache.commons.collections.bidimap.DualHashBidiMap;
import org.apache.commons.collections.list.NodeCachingLinkedList;
import org.apache.commons.collections.list.SetUniqueList;
import org.apache.commons.collections.set.ListOrderedSet;
import org.apache.commons.collections4.bag.CollectionBag;
import org.apache.commons.collections4.bag.HashBag;

/**
 * Prunes one of five Commons Collections over and over, for docs/tutorial.md.
 *
 * <p>{@code RetainAll linked-list|bidi-map|ordered-set|unique-list|bag slow|fixed ROUNDS}
 */
public final class RetainAll {
  private static final int SIZE = 20_000;

  private RetainAll() {}

  public static void main(String[] arguments) {
    if (arguments.length != 3 || !arguments[1].matches("slow|fixed")) {
      throw new IllegalArgumentException("usage: RetainAll COLLECTION slow|fixed ROUNDS");
    }
    boolean fixed = arguments[1].equals("fixed");
    List<Integer> wanted = numbers(SIZE / 2);
    for (int round = Integer.parseInt(arguments[2]); round > 0; round--) {
      Collection<?> collection = filled(arguments[0], numbers(0));
      prune(collection, wanted, fixed);
      if (collection.size() != SIZE / 2) {
        throw new AssertionError(collection.size() + " are left");
      }
    }
  }

  static void prune(Collection<?> collection, List<Integer> wanted, boolean fixed) {
    collection.retainAll(fixed ? new HashSet<>(wanted) : wanted);
  }

  private static List<Integer> numbers(int first) {
    List<Integer> numbers = new ArrayList<>();
    for (int number = first; number < first + SIZE; number++) {
      numbers.add(number);
    }
    return numbers;
  }

  @SuppressWarnings("unchecked") // Commons Collections 3 has no generics.
  private static Collection<?> filled(String kind, List<Integer> numbers) {
    switch (kind) {
      case "linked-list":
        return new NodeCachingLinkedList(numbers);
      case "bidi-map":
        BidiMap map = new DualHashBidiMap();
        numbers.forEach(number -> map.put(number, number));
        return map.values();
      case "ordered-set":
        return ListOrderedSet.decorate(numbers);
      case "unique-list":
        return SetUniqueList.decorate(numbers);
      case "bag":
        return new CollectionBag<>(new HashBag<>(numbers));
      default:
        throw new IllegalArgumentException("no such collection: " + kind);
    }
  }
}
