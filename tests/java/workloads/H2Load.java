import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.sql.Statement;

/** Fills, indexes, joins and changes an in-memory H2 database, again and again. */
public final class H2Load {
  private static final String[] SCRIPT = {
    "CREATE TABLE shelf(id INT PRIMARY KEY, aisle INT)",
    "CREATE TABLE item(id INT PRIMARY KEY, shelf INT, price DECIMAL(8, 2), label VARCHAR)",
    "INSERT INTO shelf SELECT X, MOD(X, 40) FROM SYSTEM_RANGE(0, 1999)",
    "INSERT INTO item SELECT X, MOD(X * 613, 2000), MOD(X * 17, 5000) / 3.0,"
        + " 'item ' || MOD(X * 29, 3001) FROM SYSTEM_RANGE(1, 15000)",
    "CREATE INDEX by_label ON item(label)",
    "SELECT aisle, MAX(price), COUNT(DISTINCT label) FROM item"
        + " JOIN shelf ON shelf.id = item.shelf GROUP BY aisle",
    "UPDATE item SET price = price * 2 WHERE label LIKE '%7%'",
    "SELECT label, SUM(price) FROM item GROUP BY label ORDER BY 2",
    "DELETE FROM item WHERE price > 2000",
  };

  private H2Load() {}

  public static void main(String[] args) throws SQLException {
    Driver.ready();
    while (Driver.running()) {
      try (Connection connection = DriverManager.getConnection("jdbc:h2:mem:");
          Statement statement = connection.createStatement()) {
        for (String sql : SCRIPT) {
          statement.execute(sql);
        }
      }
    }
  }
}
