package hcl

import (
	"fmt"
	"strings"
	"testing"

	"muster/internal/job/redact"
	"muster/internal/testing/expect"
	"muster/pb"
)

const sensitiveJob = `
variable "secret" {
  sensitive = true
  default   = %s
}
locals {
  encoded = base64encode(jsonencode(var.secret))
}
job "j" {
  group "g" {
    task "t" {
      driver = "raw_exec"
      config {
        command = "/bin/true"
      }
      %s
    }
  }
}`

func TestWhatIsComputedFromASensitiveVariableIsHidden(t *testing.T) {
	for _, c := range []struct{ value, expression, want string }{
		{`"s3cr3t/+"`, `var.secret`, "(hidden)"},
		{`"s3cr3t/+"`, `"db://me:${var.secret}@db"`, "db://me:(hidden)@db"},
		{`"s3cr3t/+"`, `"db://me:${urlencode(var.secret)}@db"`, "db://me:(hidden)@db"},
		{`"s3cr3t/+"`, `upper("a ${var.secret}")`, "(hidden)"},
		{`"s3cr3t/+"`, `"x ${local.encoded}"`, "x (hidden)"},
		{`"s3cr3t/+"`, `try(var.secret, "none")`, "(hidden)"},
		{`"s3cr3t/+"`, `"%{ for part in split("/", var.secret) }${part} %{ endfor }"`, "(hidden)"},
		{`"s3cr3t/+"`, `"plain"`, "plain"},
		{`"pw"`, `"db://me:${var.secret}@db"`, "(hidden)"},
		{`123456`, `"pin ${var.secret}"`, "pin (hidden)"},
		{`{ a = "first", b = ["second"] }`, `"${var.secret.a} ${var.secret.b[0]}"`, "(hidden) (hidden)"},
		{`{ a = "first" }`, `join(",", [for k, v in var.secret : strrev(v)])`, "(hidden)"},
	} {
		file, err := Parse(&pb.Source{Text: fmt.Sprintf(sensitiveJob, c.value, "env {\nA = "+c.expression+"\n}")})
		expect.NoError(t, err)
		shown := redact.Copy(redact.Of(&pb.Version{Source: file.Source}), file.Spec)
		if got := shown.Groups[0].Tasks[0].Env["A"]; got != c.want {
			t.Errorf("%s of %s is shown as %q, not %q", c.expression, c.value, got, c.want)
		}
	}
}

func TestADynamicBlockKeepsWhatIsSensitive(t *testing.T) {
	block := `dynamic "template" {
	  for_each = var.secret
	  content {
	    destination = "secrets/${template.key}"
	    data        = base64encode(template.value)
	  }
	}`
	file, err := Parse(&pb.Source{Text: fmt.Sprintf(sensitiveJob, `{ a = "first" }`, block)})
	expect.NoError(t, err)
	template := redact.Copy(redact.Of(&pb.Version{Source: file.Source}), file.Spec).Groups[0].Tasks[0].Templates[0]
	if template.Data != redact.Hidden || file.Spec.Groups[0].Tasks[0].Templates[0].Data != "Zmlyc3Q=" {
		t.Errorf("the template is shown as %v", template)
	}
}

func TestASecretStaysHiddenWhereASettingIsTakenApart(t *testing.T) {
	for _, c := range []struct{ value, block string }{
		{`"s3cr3t+/=="`, "artifact {\nsource = \"https://files.example/a\"\noptions { token = var.secret }\n}"},
		{`"git::https://files.example/s3cr3t/a//dir?ref=main"`, "artifact { source = var.secret }"},
		{`"https://files.example/a?sig=s3cr3t&archive=zip"`, "artifact { source = var.secret }"},
		{`"s3cr3t"`, "env = { (var.secret) = 1 }"},
	} {
		file, err := Parse(&pb.Source{Text: fmt.Sprintf(sensitiveJob, c.value, c.block)})
		expect.NoError(t, err)
		if shown := redact.Copy(redact.Of(&pb.Version{Source: file.Source}), file.Spec).String(); strings.Contains(shown, "s3cr3t") {
			t.Errorf("%s is shown as %s", c.block, shown)
		}
	}
}

func TestAnErrorDoesNotQuoteASensitiveVariable(t *testing.T) {
	for _, setting := range []string{"kill_timeout = var.secret", "kill_signal = var.secret", "user = file(var.secret)"} {
		_, err := Parse(&pb.Source{Text: fmt.Sprintf(sensitiveJob, `"s3cr3t"`, setting)})
		if err == nil || strings.Contains(strings.ToLower(err.Error()), "s3cr3t") {
			t.Errorf("%s: got %v", setting, err)
		}
	}
}
