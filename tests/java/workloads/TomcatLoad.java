import jakarta.servlet.http.HttpServlet;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.io.InputStream;
import java.net.Proxy;
import java.net.URI;
import java.net.URL;
import org.apache.catalina.Context;
import org.apache.catalina.LifecycleException;
import org.apache.catalina.startup.Tomcat;

/** Serves one servlet on loopback, from the folder in its argument, and is its own client. */
public final class TomcatLoad {
  private static final String LOOPBACK = "127.0.0.1";

  private TomcatLoad() {}

  // Later releases of Tomcat 10.1 deprecate the one way of mapping that all of them have.
  @SuppressWarnings("deprecation")
  public static void main(String[] args) throws IOException, LifecycleException {
    Tomcat tomcat = new Tomcat();
    tomcat.setBaseDir(args[0]);
    tomcat.setPort(0);
    tomcat.getConnector().setProperty("address", LOOPBACK);
    Context context = tomcat.addContext("", null);
    Tomcat.addServlet(context, "table", new Table());
    context.addServletMappingDecoded("/table", "table");
    tomcat.start();

    int port = tomcat.getConnector().getLocalPort();
    URL url = URI.create("http://" + LOOPBACK + ":" + port + "/table?rows=50").toURL();
    Driver.ready();
    while (Driver.running()) {
      try (InputStream body = url.openConnection(Proxy.NO_PROXY).getInputStream()) {
        Driver.sink = body.readAllBytes().length;
      }
    }
    tomcat.stop();
    tomcat.destroy();
  }

  private static final class Table extends HttpServlet {
    private static final long serialVersionUID = 1;

    @Override
    protected void doGet(HttpServletRequest request, HttpServletResponse response)
        throws IOException {
      response.setContentType("text/plain");
      int rows = Integer.parseInt(request.getParameter("rows"));
      for (int row = 0; row < rows; row++) {
        response.getWriter().printf("%d squared is %d%n", row, row * row);
      }
    }
  }
}
