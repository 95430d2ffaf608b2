import org.mozilla.javascript.Context;
import org.mozilla.javascript.Script;
import org.mozilla.javascript.Scriptable;

/** A script that builds a trie and walks it: property look-ups, strings, closures and recursion. */
final class Rhino implements Workload {
  private static final String SOURCE =
      String.join(
          "\n",
          "function insert(node, word) {",
          "  for (var i = 0; i < word.length; i++) {",
          "    var letter = word.charAt(i);",
          "    node = node.next[letter] || (node.next[letter] = { next: {}, count: 0 });",
          "  }",
          "  node.count++;",
          "}",
          "function weigh(node, depth) {",
          "  return Object.keys(node.next).sort().reduce(function (sum, letter) {",
          "    return sum + weigh(node.next[letter], depth + 1);",
          "  }, node.count * depth);",
          "}",
          "var root = { next: {}, count: 0 };",
          "for (var n = 1; n <= 1500; n++) insert(root, (n * n * 7919).toString(36));",
          "weigh(root, 0);");

  private final Context context = Context.enter();
  private final Scriptable scope = context.initStandardObjects();
  private final Script script = context.compileString(SOURCE, "trie", 1, null);

  Rhino(String[] arguments) {}

  @Override
  public long step() {
    return (long) Context.toNumber(script.exec(context, scope));
  }
}
