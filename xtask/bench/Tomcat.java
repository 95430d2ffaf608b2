import jakarta.servlet.http.HttpServlet;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.io.PrintWriter;
import java.util.logging.LogManager;
import org.apache.catalina.Context;
import org.apache.catalina.LifecycleException;
import org.apache.catalina.connector.Connector;

/** Serves one page on loopback. The load comes from wrk, so there is nothing to step. */
final class Tomcat implements Workload {
  private final Connector connector;

  Tomcat(String[] arguments) throws LifecycleException {
    LogManager.getLogManager().reset();
    org.apache.catalina.startup.Tomcat server = new org.apache.catalina.startup.Tomcat();
    server.setPort(0);
    connector = server.getConnector();
    connector.setProperty("address", "127.0.0.1");
    connector.setProperty("maxKeepAliveRequests", "-1");
    Context context = server.addContext("", null);
    org.apache.catalina.startup.Tomcat.addServlet(context, "table", new Table()).addMapping("/");
    server.start();
  }

  @Override
  public long step() {
    return 0;
  }

  @Override
  public String counters() {
    return Integer.toString(connector.getLocalPort());
  }

  private static final class Table extends HttpServlet {
    private static final long serialVersionUID = 1;

    @Override
    protected void doGet(HttpServletRequest request, HttpServletResponse response)
        throws IOException {
      response.setContentType("text/csv");
      PrintWriter page = response.getWriter();
      for (int row = 0; row < 20; row++) {
        page.write(row + "," + row * row + "\n");
      }
    }
  }
}
