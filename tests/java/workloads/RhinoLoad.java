import org.mozilla.javascript.Context;
import org.mozilla.javascript.Script;
import org.mozilla.javascript.Scriptable;

/** Has Rhino compile a script to classes, and runs it again and again. */
public final class RhinoLoad {
  private static final String SOURCE =
      String.join(
          "\n",
          "function insert(node, key) {",
          "  if (!node) return {key: key, label: 'k' + key % 97};",
          "  var side = key < node.key ? 'low' : 'high';",
          "  node[side] = insert(node[side], key);",
          "  return node;",
          "}",
          "function labels(node) {",
          "  return node ? labels(node.low).concat([node.label], labels(node.high)) : [];",
          "}",
          "var root = null;",
          "for (var i = 1; i < 4000; i++) root = insert(root, i * 7919 % 4001);",
          "labels(root).sort().join().replace(/k(\\d)\\d/g, '$1').length",
          "  + JSON.stringify(root).length;");

  private RhinoLoad() {}

  public static void main(String[] args) {
    Context context = Context.enter();
    Scriptable scope = context.initStandardObjects();
    Script script = context.compileString(SOURCE, "tree.js", 1, null);
    Driver.ready();
    while (Driver.running()) {
      Driver.sink = (long) Context.toNumber(script.exec(context, scope));
    }
  }
}
