import jakarta.servlet.http.HttpServlet;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.io.PrintWriter;
import java.util.concurrent.atomic.AtomicLongArray;
import java.util.logging.LogManager;
import org.apache.catalina.Context;
import org.apache.catalina.LifecycleException;
import org.apache.catalina.connector.Connector;

/**
 * Serves one page on loopback. The load comes from wrk, so there is nothing to step.
 *
 * <p>wrk sends a connection's next request as soon as it has the answer, so the time between two is
 * the latency that it sees. The counters are the port, and then a histogram of those times.
 */
final class Tomcat implements Workload {
  private static final Latencies ROUND_TRIPS = new Latencies();
  private static final AtomicLongArray LAST_REQUEST_NS_BY_PORT = new AtomicLongArray(1 << 16);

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
    return connector.getLocalPort() + " " + ROUND_TRIPS;
  }

  private static void countRequest(int port) {
    long nowNs = System.nanoTime();
    ROUND_TRIPS.add(nowNs - LAST_REQUEST_NS_BY_PORT.getAndSet(port, nowNs));
  }

  private static final class Table extends HttpServlet {
    private static final long serialVersionUID = 1;

    @Override
    protected void doGet(HttpServletRequest request, HttpServletResponse response)
        throws IOException {
      countRequest(request.getRemotePort());
      response.setContentType("text/csv");
      PrintWriter page = response.getWriter();
      for (int row = 0; row < 20; row++) {
        page.write(row + "," + row * row + "\n");
      }
    }
  }
}
