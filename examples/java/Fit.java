// Fits an enzyme's saturation curve by Gauss-Newton, from the Jacobian of its residuals. Needs Gson.
import com.google.gson.Gson;
import com.google.gson.JsonObject;
import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import java.util.Base64;
import java.util.List;
import java.util.Map;

public class Fit {
    static final String URL = System.getenv().getOrDefault("TAPEWIRE_URL", "http://127.0.0.1:8000");
    static final String KEY = System.getenv().getOrDefault("TAPEWIRE_API_KEY", "");
    static final HttpClient HTTP = HttpClient.newHttpClient();
    static final Gson GSON = new Gson();

    static JsonObject call(String method, String path, Map<String, ?> body) throws IOException, InterruptedException {
        var request = HttpRequest.newBuilder(URI.create(URL + path))
                .method(method, HttpRequest.BodyPublishers.ofString(GSON.toJson(body)));
        if (!KEY.isEmpty()) request.header("Authorization", "Bearer " + KEY);
        var response = HTTP.send(request.build(), HttpResponse.BodyHandlers.ofString());
        if (response.statusCode() != 200) throw new IOException(response.body());
        return GSON.fromJson(response.body(), JsonObject.class);
    }

    /** Bytes are quicker than decimals for long arrays. A ByteBuffer is big-endian unless told otherwise. */
    static Map<String, ?> tensor(String id, double[] values) {
        var bytes = ByteBuffer.allocate(Double.BYTES * values.length).order(ByteOrder.LITTLE_ENDIAN);
        bytes.asDoubleBuffer().put(values);
        return Map.of("id", id, "dtype", "float64", "base64", Base64.getEncoder().encodeToString(bytes.array()));
    }

    public static void main(String[] args) throws IOException, InterruptedException {
        double top = 212.7, half = 0.064;
        double[] dose = {0.02, 0.06, 0.11, 0.22, 0.56, 1.1};
        double[] rate = Arrays.stream(dose).map(s -> top * s / (half + s)).toArray();

        // A context that is left behind ends after ttl_s idle seconds.
        var context = "/v1/contexts/" + call("POST", "/v1/contexts", Map.of("ttl_s", 60)).get("id").getAsString();
        call("POST", context + "/tensors", tensor("dose", dose));
        call("POST", context + "/tensors", tensor("rate", rate));
        call("PUT", context + "/functions/residuals",
                Map.of("params", List.of("p"), "expr", "p[0] * dose / (p[1] + dose) - rate"));

        double[] p = {150, 0.1};
        for (int step = 0; step < 10; step++) {
            var at = call("POST", context + "/functions/residuals/grad",
                    Map.of("inputs", Map.of("p", p), "wrt", List.of("p")));
            var r = GSON.fromJson(at.get("value"), double[].class);
            var jacobian = GSON.fromJson(at.getAsJsonObject("gradients").get("p"), double[][].class);
            double a = 0, b = 0, d = 0, g0 = 0, g1 = 0; // the normal equations
            for (int i = 0; i < r.length; i++) {
                double u = jacobian[i][0], v = jacobian[i][1];
                a += u * u;
                b += u * v;
                d += v * v;
                g0 += u * r[i];
                g1 += v * r[i];
            }
            p[0] -= (d * g0 - b * g1) / (a * d - b * b);
            p[1] -= (a * g1 - b * g0) / (a * d - b * b);
        }
        call("DELETE", context, Map.of());

        System.out.printf("top %.9f, half %.9f; the data were made from %s and %s%n", p[0], p[1], top, half);
        if (!(Math.hypot(p[0] / top - 1, p[1] / half - 1) < 1e-9)) throw new AssertionError("they differ");
    }
}
