import java.io.File;
import java.util.ArrayList;
import java.util.List;
import javax.tools.ToolProvider;

/** Compiles the sources in one folder into another, again and again. */
public final class JavacLoad {
  private JavacLoad() {}

  public static void main(String[] args) {
    List<String> options = new ArrayList<>(List.of("-proc:none", "-g", "-d", args[1]));
    for (File source : new File(args[0]).listFiles((folder, name) -> name.endsWith(".java"))) {
      options.add(source.getPath());
    }
    String[] words = options.toArray(new String[0]);
    Driver.ready();
    while (Driver.running()) {
      if (ToolProvider.getSystemJavaCompiler().run(null, null, null, words) != 0) {
        throw new IllegalStateException("the sources did not compile");
      }
    }
  }
}
