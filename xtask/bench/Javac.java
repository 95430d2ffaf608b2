import java.io.ByteArrayOutputStream;
import java.io.OutputStream;
import java.net.URI;
import java.util.List;
import javax.tools.FileObject;
import javax.tools.ForwardingJavaFileManager;
import javax.tools.JavaCompiler;
import javax.tools.JavaFileManager;
import javax.tools.JavaFileObject;
import javax.tools.SimpleJavaFileObject;
import javax.tools.StandardJavaFileManager;
import javax.tools.ToolProvider;

/** Compiles the source files that its arguments name, into memory. */
final class Javac implements Workload {
  private static final List<String> OPTIONS = List.of("-proc:none", "-Xlint:all,-path");

  private final JavaCompiler compiler = ToolProvider.getSystemJavaCompiler();
  private final ByteArrayOutputStream classes = new ByteArrayOutputStream();
  private final Iterable<? extends JavaFileObject> sources;
  private final JavaFileManager files;

  Javac(String[] arguments) {
    StandardJavaFileManager standard = compiler.getStandardFileManager(null, null, null);
    sources = standard.getJavaFileObjects(arguments);
    files =
        new ForwardingJavaFileManager<>(standard) {
          @Override
          public JavaFileObject getJavaFileForOutput(
              Location location, String name, JavaFileObject.Kind kind, FileObject sibling) {
            return new SimpleJavaFileObject(URI.create("memory:/" + name), kind) {
              @Override
              public OutputStream openOutputStream() {
                return classes;
              }
            };
          }
        };
  }

  @Override
  public long step() {
    classes.reset();
    if (!compiler.getTask(null, files, null, OPTIONS, null, sources).call()) {
      throw new IllegalStateException("the sources don't compile");
    }
    return classes.size();
  }
}
