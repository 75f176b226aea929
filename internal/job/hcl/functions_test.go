package hcl

import (
	"testing"
)

func TestFunctions(t *testing.T) {
	for expr, want := range map[string]string{
		`format("%03d-%s", 7, upper("a"))`:                                                    "007-A",
		`join(",", formatlist("%s!", ["a", "b"]))`:                                            "a!,b!",
		`replace(regex_replace("a1", "[0-9]", "-"), "a", "b")`:                                "b-",
		`indent(2, "a\nb")`:                                                                   "a\n  b",
		`length(setproduct([1, 2], [3, 4]))`:                                                  "4",
		`jsonencode([length("né"), length({ a = 1 }), length([])])`:                           "[2,1,0]",
		`startswith("ab", "a") && endswith("ab", "b")`:                                        "true",
		`strcontains("a", "abc")`:                                                             "false",
		`"${base64encode("é?>")} ${base64decode("aGk=")}"`:                                    "w6k/Pg== hi",
		`urlencode("a b&c")`:                                                                  "a+b%26c",
		`join(" ", [for s in [md5(""), sha1(""), sha256(""), sha512("")] : substr(s, 0, 4)])`: "d41d da39 e3b0 cf83",
		`"${dirname("a/b/c")} ${basename("a/b/c")}"`:                                          "a/b c",
		`yamldecode("a: [x]").a[0]`:                                                           "x",
		`try(base64decode("/w=="), "not text")`:                                               "not text",
		`can(length(1))`:                                                                      "false",
		`uuidv4() != uuidv4() && can(timeadd(timestamp(), "1h"))`:                             "true",
		`index(["a", "b"], "b")`:                                                              "1",
		`"%{ for x in [1, 2] }${x};%{ endfor }%{ if true }y%{ endif }"`:                       "1;2;y",
	} {
		file, err := Read("j.hcl", []byte(inTask("env { A = "+expr+" }")), Inputs{})
		if err != nil {
			t.Error(err)
			continue
		}
		if got := file.Spec.Groups[0].Tasks[0].Env["A"]; got != want {
			t.Errorf("%s = %q, want %q", expr, got, want)
		}
	}
}
