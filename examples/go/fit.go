// Fits a straight line by gradient descent. Each step is one batch: a tape, eager ops, a gradient and an update.
package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"math"
	"net/http"
	"os"
)

type object = map[string]any

// call sends body as JSON, and decodes the answer into reply.
func call(method, path string, body, reply any) {
	url := os.Getenv("TAPEWIRE_URL")
	if url == "" {
		url = "http://127.0.0.1:8000"
	}
	text, err := json.Marshal(body) // fails on NaN and Inf, which must be sent as strings
	check(err)
	request, err := http.NewRequest(method, url+path, bytes.NewReader(text))
	check(err)
	if key := os.Getenv("TAPEWIRE_API_KEY"); key != "" {
		request.Header.Set("Authorization", "Bearer "+key)
	}
	response, err := http.DefaultClient.Do(request)
	check(err)
	defer response.Body.Close()
	text, err = io.ReadAll(response.Body)
	check(err)
	if response.StatusCode != http.StatusOK {
		log.Fatalf("%s %s: %s", method, path, text)
	}
	check(json.Unmarshal(text, reply))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// op is a command. An input is a tensor's id or a number.
func op(output, name string, inputs ...any) object {
	return object{"do": "op", "op": name, "inputs": inputs, "outputs": []string{output}}
}

func main() {
	x := []float64{-1.5, -1, -0.2, 0.4, 1.1, 1.9}
	y := []float64{-2.1, -0.8, 0.7, 1.7, 3.4, 4.6}

	// A context that is left behind ends after ttl_s idle seconds.
	var context struct{ ID string }
	call("POST", "/v1/contexts", object{"ttl_s": 60}, &context)
	path := "/v1/contexts/" + context.ID
	defer call("DELETE", path, object{}, &struct{}{})
	batch := func(commands ...object) []struct{ Value float64 } {
		var reply struct{ Results []struct{ Value float64 } }
		call("POST", path+"/batch", object{"commands": commands}, &reply)
		return reply.Results
	}

	batch(
		object{"do": "tensor", "id": "x", "value": x},
		object{"do": "tensor", "id": "y", "value": y},
		object{"do": "tensor", "id": "a", "value": 0, "variable": true},
		object{"do": "tensor", "id": "b", "value": 0, "variable": true},
	)
	for step := 0; step < 60; step++ {
		batch(
			object{"do": "tape", "id": "t"}, // watches the variables by itself
			op("h", "Mul", "a", "x"),
			op("h", "Add", "h", "b"),
			op("h", "SquaredDifference", "h", "y"),
			op("loss", "Mean", "h"),
			object{"do": "gradient", "tape": "t", "targets": []string{"loss"},
				"sources": []string{"a", "b"}, "outputs": []string{"da", "db"}},
			object{"do": "op", "op": "ApplyGradientDescent", "inputs": []any{"a", 0.3, "da"}},
			object{"do": "op", "op": "ApplyGradientDescent", "inputs": []any{"b", 0.3, "db"}},
		)
	}
	// A batch is answered once it is queued. sync waits, and reports any update that failed.
	results := batch(object{"do": "sync"}, object{"do": "read", "id": "a"}, object{"do": "read", "id": "b"})
	a, b := results[1].Value, results[2].Value

	var n, sx, sy, sxx, sxy float64
	for i := range x {
		n, sx, sy, sxx, sxy = n+1, sx+x[i], sy+y[i], sxx+x[i]*x[i], sxy+x[i]*y[i]
	}
	slope := (n*sxy - sx*sy) / (n*sxx - sx*sx)
	intercept := (sy - slope*sx) / n
	fmt.Printf("y = %.9f x + %.9f; the closed form gives %.9f x + %.9f\n", a, b, slope, intercept)
	if !(math.Hypot(a-slope, b-intercept) < 1e-9) {
		log.Fatal("they differ")
	}
}
