// Starts Swagger UI on the service's own document.

SwaggerUIBundle({
  url: "openapi.json",
  dom_id: "#viewer",
  deepLinking: true,
  tryItOutEnabled: true,
  defaultModelsExpandDepth: 0,
  // Left to itself it sends the document's address to a validator on the internet.
  validatorUrl: null,
});
