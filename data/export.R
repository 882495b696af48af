# Writes oats.csv and wheat.csv from the nlme package. Run it in this folder: Rscript export.R
oats <- with(nlme::Oats, data.frame(block = Block, variety = Variety, nitrogen = nitro, yield = yield))
write.csv(oats, "oats.csv", row.names = FALSE, quote = FALSE)

# Plot centres are 4.3 apart in latitude and 1.2 apart in longitude.
wheat <- with(nlme::Wheat2, data.frame(
  block = paste0("B", Block), variety = variety, row = round(latitude / 4.3), column = round(longitude / 1.2),
  latitude = latitude, longitude = longitude, yield = yield
))
write.csv(wheat, "wheat.csv", row.names = FALSE, quote = FALSE)
